"""All that differs between Linux, Windows and macOS. No other Python asks which system it runs on."""

from crosstie.core.system.files import locked, replace_file, use_utf8_streams
from crosstie.core.system.forking import after_fork
from crosstie.core.system.installing import how_to_install, install_command
from crosstie.core.system.libraries import (
    LIBRARY_FLAGS,
    LIBRARY_SUFFIX,
    SYSTEM,
    library_linked_to,
    load_library,
    split_command,
)
from crosstie.core.system.memory import (
    available_memory,
    drop_pages,
    mapped_memory,
    peak_resident_memory,
    prefer_huge_pages,
    private_pages,
    total_memory,
)
from crosstie.core.system.processor import may_have_gpu, processor_features, processor_name, usable_cores

__all__ = [
    "LIBRARY_FLAGS",
    "LIBRARY_SUFFIX",
    "SYSTEM",
    "after_fork",
    "available_memory",
    "drop_pages",
    "how_to_install",
    "install_command",
    "library_linked_to",
    "load_library",
    "locked",
    "mapped_memory",
    "may_have_gpu",
    "peak_resident_memory",
    "prefer_huge_pages",
    "private_pages",
    "processor_features",
    "processor_name",
    "replace_file",
    "split_command",
    "total_memory",
    "usable_cores",
    "use_utf8_streams",
]
