"""With --plugin, lets an AVX-512 processor that lacks bfloat16 train in it, for its rounding."""

import hpcdl.native.backends

if not hpcdl.native.backends.bfloat16_build():
    hpcdl.native.backends.bfloat16_build = lambda: "bfloat16_widened"
