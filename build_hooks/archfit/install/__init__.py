"""`archfit install` and `archfit wheel`: pip finds and installs, and archfit builds."""
