"""What every other layer needs: errors, reasons, locations, options, and what differs between Pythons."""
