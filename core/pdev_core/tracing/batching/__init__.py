"""`vmap`. The function is traced for one element, and its program is replayed on the whole batch.

A value is *batched* if it differs between the elements. It then has the batch as its first axis.
"""
