"""Taking over the timeouts that a ServiceConnect for Node service left, in its queue or in its MongoDB."""

NODE_TIMEOUTS = "serviceconnect.timeouts"
