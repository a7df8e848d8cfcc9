"""Runs other libraries' models on sieveops. Each module needs its library installed."""
