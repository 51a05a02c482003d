"""Support for frameworks. Each module imports its own, so `servicebus` imports none of them."""
