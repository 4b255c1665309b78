from recipes.benchmarks.neon import ARITHMETIC, COUNTED, loops

ASSEMBLY = """
scale.isra.0:
.L1:
	mov	x3, 0
.L2:
	ldr	q1, [sp, 16]
	cbz	x4, .L4  // A cold path.
.L3:
	fmla	v0.4s, v1.4s, v2.s[0]
	bne	.L2
	cbnz	x5, .L1
	ret
.L4:
	b	.L3
"""


def test_only_the_innermost_loop_is_found():
    (loop,) = loops(ASSEMBLY)
    assert (loop.function, len(loop.instructions)) == ("scale", 4)
    assert loop.count(ARITHMETIC) == loop.count(COUNTED["Vectors to or from the stack"]) == 1
