"""What `sieveops bench` runs. The command and its JSON are public; these modules are not."""
