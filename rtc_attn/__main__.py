"""`python -m rtc_attn` is the `rtc-attn` command."""

from rtc_attn.cli import main  # type: ignore[import-not-found]  # in a checkout, cli lies beside the package

if __name__ == "__main__":
    main(prog_name="rtc-attn")
