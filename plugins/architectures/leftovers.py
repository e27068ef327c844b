"""Refuses a file that holds more than its architecture applied, since the model's results would be wrong."""

import reprlib
from collections.abc import Callable

from crosstie.plugins.architectures.model import Model
from crosstie.plugins.files import ModelFile, ModelFileError

# These repeat what the tensors show, or matter only to parts that read them.
_DESCRIPTIVE = {
    *("vocab_size", "feed_forward_length", "tensor_data_layout", "pooling_type", "full_attention_interval"),
    *("expert_count", "expert_used_count", "expert_shared_count", "leading_dense_block_count", "moe_every_n_layers"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("expert_weights_norm", "expert_weights_scale", "expert_gating_func"),
    *("rope.dimension_sections", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
}
# Settings that are not applied, with the values at which they do nothing.
_HARMLESS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("attention.causal", "rope.scaling.yarn_ext_factor"), (1,)),
    **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale"), (0, 1)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0, 1)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.sliding_window"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "use_parallel_residual"), (0,)),
    **dict.fromkeys(("rope.scaling.yarn_log_multiplier", "rope.scaling.alpha"), (0,)),
}
_OTHER_SENSES = ("v.", "a.", "mm.", "vision.", "audio.")


def leaving_nothing(build: Callable[[ModelFile], Model]) -> Callable[[ModelFile], Model]:
    def checked(file: ModelFile) -> Model:
        model, settings = build(file), file.metadata
        for key in settings.unread():
            idle = key in _DESCRIPTIVE or key.startswith(_OTHER_SENSES) or settings[key] in _HARMLESS.get(key, ())
            if not idle:
                raise settings.error(key, f"is {reprlib.repr(settings[key])}, which crosstie does not apply")
        if left := [name for name in file.untaken() if not name.startswith(_OTHER_SENSES)]:
            more = f" and {len(left) - 1:,} more" if len(left) > 1 else ""
            raise ModelFileError(
                f"{file.source} has the tensor {left[0]}{more}, which crosstie does not apply to a "
                f"{file.architecture} model with these settings"
            )
        return model

    return checked
