"""What a new run adds to its `lora` section, so that it trains what the section means."""
