"""What a command runs, where and in what order. It never opens a device, and never imports torch."""
