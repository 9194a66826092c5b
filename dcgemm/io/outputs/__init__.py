"""The places that a result can go, and whether each is begun, resumed or finished."""
