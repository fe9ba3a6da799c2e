"""Features that an ordinary batch does not need.

They are the skipping of spikes, the step inside the backward, the diagnosis of skipped steps, the audit, the HTML
report and the command line.
"""
