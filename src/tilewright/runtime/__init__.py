"""What an engine, a plan and a primitive are, whatever they run on. Private."""

__all__: list[str] = []
