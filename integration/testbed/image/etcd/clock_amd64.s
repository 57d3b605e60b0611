#include "textflag.h"

#define SYS_clock_gettime 228

// gettime stands in for the kernel's vDSO function, and so has C's convention:
// DI is the clock, of which 0 is the wall clock, and SI points to the seconds.
TEXT gettime<>(SB), NOSPLIT|NOFRAME, $0
	MOVL  $SYS_clock_gettime, AX
	SYSCALL
	TESTL DI, DI
	JNZ   done
	MOVQ  ·wallOffset(SB), CX
	ADDQ  CX, (SI)
done:
	RET

// func hookClock()
TEXT ·hookClock(SB), NOSPLIT, $0-0
	LEAQ gettime<>(SB), AX
	MOVQ AX, runtime·vdsoClockgettimeSym(SB)
	RET
