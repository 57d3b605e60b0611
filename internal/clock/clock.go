// Package clock has the one test of whether a lease's time has run out.
package clock

import "time"

// Passed reads both clocks: the monotonic one stands still while a machine is
// suspended, and the wall clock can be set back.
func Passed(now, deadline time.Time) bool {
	return !now.Before(deadline) || !now.Round(0).Before(deadline.Round(0))
}
