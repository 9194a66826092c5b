"""The frozen vocabulary that every other layer speaks."""
