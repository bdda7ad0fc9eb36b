"""`cond`, `while_loop`, `scan` and `remat`: ops that hold programs.

Each callable is traced as a *branch*, and becomes a program in the attributes of one node. What a
branch uses from outside is an input of that node, and each outer tensor that it writes is one more
result. A predicate is *uniform* if it is replicated, so that all devices go the same way.
"""
