"""The Methods paragraph. It reads a finished result, and imports none of the stages that made it."""
