"""Shape rules, which are consulted only when a size or a number is symbolic.

A rule takes the op's own arguments, after the op has succeeded on this call's sizes. It gives the
result's shape, or a list for several results, and asks `Symbols` whatever must stay true for the op to
be valid. A result that only `backward` needs may be left out, or be None. A rule that gives up, or
disagrees with the real result, makes the sizes static.
"""
