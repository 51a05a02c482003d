"""All that is due later: one pump, which works off any kind of timer."""
