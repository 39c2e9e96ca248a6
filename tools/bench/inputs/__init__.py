"""What large inputs cost: PDFs, images, and requests past a limit."""
