"""Every directive, declared once. Each class is a section of the reference page."""
