"""The public operations. Each checks its input, states a problem and hands it over."""
