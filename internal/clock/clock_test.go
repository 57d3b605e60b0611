package clock_test

import (
	"testing"
	"time"

	"github.com/dlock/dlock/internal/clock"
)

func TestAnExpiryIsNeverShortenedAndALapseIsFinal(t *testing.T) {
	var e clock.Expiry
	e.Extend(time.Unix(10, 0))
	e.Extend(time.Unix(5, 0))
	if e.Check(time.Unix(10, 0)) || e.Lapsed() {
		t.Fatal("it lapsed before its latest time had passed")
	}
	e.Check(time.Unix(11, 0))
	if e.Extend(time.Unix(20, 0)); !e.Lapsed() || !e.Check(time.Unix(12, 0)) {
		t.Fatal("a lapsed ticket came back")
	}
}
