"""The charge and energy of a fix: measured with a current meter, or modelled."""
