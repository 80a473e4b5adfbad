"""Tools that measure what a faster or smaller setting costs."""
