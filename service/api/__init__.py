"""The HTTP routes. They parse and authorise; the modules behind them decide."""
