"""The `recause` command, which is also `python -m recause`."""

from recause.packages import import_packages


def main() -> int:
    import_packages(warn=False)
    from flows import cli

    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
