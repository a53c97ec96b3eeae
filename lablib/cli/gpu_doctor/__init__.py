"""`lablib doctor --gpu`: prove that this machine's GPUs give right answers, and measure them."""
