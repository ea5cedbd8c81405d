"""Python runs this first in each process on the null GPU, also in those that a launcher starts."""

from null_gpu.adaptations import adapt_on_import

adapt_on_import()
