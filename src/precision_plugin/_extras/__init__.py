"""Features that a batch does not need: spikes, the step inside the backward, the diagnosis, and the tools."""
