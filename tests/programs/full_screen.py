"""Shows the keys that it has got, and counts Ctrl-C. Ends with q."""

import curses


def main(screen):
    keys = ""
    while not keys.endswith("q"):
        try:
            screen.clear()
            screen.addstr(3, 5, f"keys [{keys}]")
            key = screen.getch()
            keys += chr(key) if 0 < key < 128 else ""
        except KeyboardInterrupt:
            keys += "^"


curses.wrapper(main)
