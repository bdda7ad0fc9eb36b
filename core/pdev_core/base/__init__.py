"""What everything uses: errors, NumPy's arrays, trees, source lines and text."""
