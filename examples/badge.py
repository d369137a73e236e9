"""Prints the tag's zone and position. Install it with `radiofix deploy --app badge.py`."""

import radiofix_node

for fix in radiofix_node.start():
    print(fix.zone, fix.x, fix.y, fix.radius, fix.status)
