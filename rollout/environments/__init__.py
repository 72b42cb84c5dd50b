"""An environment is one object for each session: it gives the first observation, offers tools, and is graded."""
