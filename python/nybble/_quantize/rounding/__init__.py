"""From a weight and what is known of its layer to the stored codes, scales and extras."""
