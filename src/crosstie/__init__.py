"""Array programs that run on any device, and only in ways that the device was seen to get right."""

# The names are imported on first use, so that the command can guard against Ctrl-C before numpy loads.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from crosstie.core.public import *  # noqa: F403
else:

    def _names():
        from crosstie.core import public

        globals().update({name: getattr(public, name) for name in public.__all__}, __all__=public.__all__)
        return globals()

    def __getattr__(name):
        if name not in _names():
            raise AttributeError(f"module 'crosstie' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return list(_names())
