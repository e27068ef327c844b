"""An encoder follows the files that are published with it, or refuses them."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.plugins.onnx.models import onnx, parsed

from crosstie.plugins.onnx import Unsupported  # isort: skip
from crosstie.plugins.onnx.encoder import Encoder  # isort: skip

LOOK_UP = "(int64[b, n] input_ids, int64[b, n] attention_mask) => (float[b, n, 2] y) { y = Gather(table, input_ids) }"


def test_a_dense_layer_that_the_onnx_file_lacks_is_refused(tmp_path):
    onnx.save(parsed(LOOK_UP, table=np.float32([[6, 0], [0, 8]])), model := str(tmp_path / "model.onnx"))
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    np.testing.assert_allclose(Encoder(model, device="reference").embed([0, 1]), [0.6, 0.8], rtol=1e-6)
    (tmp_path / "2_Dense").mkdir()
    (tmp_path / "2_Dense" / "config.json").write_text("{}")
    with pytest.raises(Unsupported, match="dense layer"):
        Encoder(model, device="reference")
