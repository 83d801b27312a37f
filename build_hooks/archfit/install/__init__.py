"""`archfit install` and `archfit wheel`: pip resolves and installs, and archfit builds."""
