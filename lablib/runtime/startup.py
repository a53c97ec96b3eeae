# For a kernel's PYTHONSTARTUP. Until lablib is loaded, IPython can only say that it does not know %%ranks.
# This runs among the user's variables before their first cell, so it imports nothing slow and leaves no name.


def _explain_ranks() -> None:
    import sys

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:  # plain Python, in one of JupyterLab's terminals
        return
    from IPython.core.error import UsageError
    from IPython.core.magic import no_var_expand

    @no_var_expand
    def ranks(line: str, cell: str) -> None:
        """Run this cell on the ranks, once `%load_ext lablib` has run."""
        raise UsageError(
            "%%ranks needs `%load_ext lablib` and a Cluster, and a new or restarted kernel has neither. "
            "Run the cells above first: Run > Run All Above Selected Cell."
        )

    shell.register_magic_function(ranks, "cell")


_explain_ranks()
del _explain_ranks
