"""Print docs/commands.md from the commands' own help."""

import click

from facecli.cli import COMMANDS, main


def format_command_reference():
    """Return a Markdown page with the `--help` text of every command."""
    sections = ["# Commands\n\nGenerated from the commands by `make docs`. [What they share](conventions.md).\n"]
    for name in COMMANDS:
        command = main.get_command(None, name)
        context = click.Context(command, info_name=name, terminal_width=116, **command.context_settings)
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(format_command_reference(), end="")
