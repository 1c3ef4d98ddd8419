"""Remedies shared by the errors and the diagnostics about the logging policy."""


def format_pinned_position_remedy(position: str) -> str:
    """Return the advice for a position whose items the logging policy doesn't explain."""
    return (
        f"The likely cause is that something else, such as an advert, fills position {position}. "
        f"Set log.pinned_positions to [{position}]."
    )
