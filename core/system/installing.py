"""Commands that install what is missing, as this system and this environment would run them."""

import importlib.metadata
import os
import re
import shutil
import sys

_MANAGERS = {
    "apt-get": "apt-get install",
    "dnf": "dnf install",
    "pacman": "pacman -S",
    "brew": "brew install",
    "winget": "winget install",
}
_PACKAGES = {
    "glslang": {
        "apt-get": "glslang-tools",
        "dnf": "glslang",
        "pacman": "glslang",
        "brew": "glslang",
        "winget": "KhronosGroup.VulkanSDK",
    },
    "vulkan": {
        "apt-get": "libvulkan1 mesa-vulkan-drivers",
        "dnf": "vulkan-loader mesa-vulkan-drivers",
        "pacman": "vulkan-icd-loader vulkan-radeon vulkan-intel",
        "brew": "vulkan-loader molten-vk && export DYLD_FALLBACK_LIBRARY_PATH=$(brew --prefix)/lib:/usr/lib",
    },
    "opencl": {"apt-get": "pocl-opencl-icd", "dnf": "pocl", "pacman": "pocl"},
}


def _quoted(word: str) -> str:
    """Every system's shell takes double quotes."""
    return word if re.fullmatch(r"[\w./:\\-]+", word) else f'"{word}"'


def install_command(extra: str) -> str:
    """Adds an extra to the running environment. It names the extra's packages, since no index has crosstie itself."""
    requirements = (each.partition(";") for each in importlib.metadata.requires("crosstie") or ())
    packages = [
        name.strip() for name, _, marker in requirements if re.search(f"extra == .{re.escape(extra)}.$", marker)
    ]
    python = _quoted(sys.executable)
    # Asking the import system for pip would make a later `import setuptools` fail, through that package's hook.
    if any(importlib.metadata.distributions(name="pip")):
        installer = f"{python} -m pip install"
    elif shutil.which("uv"):
        installer = f"uv pip install --python {python}"
    else:
        installer = f"{python} -m ensurepip && {python} -m pip install"
    return " ".join([installer, *map(_quoted, packages)])


def how_to_install(what: str, otherwise: str) -> str:
    """The command of this system's package manager for "glslang", "vulkan" or "opencl", if it has one."""
    for manager, packages in _PACKAGES[what].items():
        if shutil.which(manager):
            needs_root = sys.platform == "linux" and manager != "brew" and os.geteuid() != 0
            return f"`{'sudo ' if needs_root else ''}{_MANAGERS[manager]} {packages}`"
    return otherwise
