// Package clock has the tests of whether a lease's time, or a ticket's, has run out.
package clock

import "time"

// Passed reads both clocks: the monotonic one stands still while a machine is
// suspended, and the wall clock can be set back.
func Passed(now, deadline time.Time) bool {
	return !now.Before(deadline) || !now.Round(0).Before(deadline.Round(0))
}

// An Expiry gives a ticket a lease of its own, on a server that has one lease or session
// for all of a client's tickets. Without it, a request that lands after its own removal
// would leave a ticket for as long as the client lives. The zero value has run out.
type Expiry struct {
	at     time.Time
	lapsed bool
}

// Extend never shortens e, since the ticket's holder may have been promised more.
func (e *Expiry) Extend(to time.Time) {
	if to.After(e.at) {
		e.at = to
	}
}

// Check reports whether the ticket has lapsed by now, and may be deleted. That is for
// good, since the deletion could land at any time.
func (e *Expiry) Check(now time.Time) bool {
	e.lapsed = e.lapsed || now.After(e.at)
	return e.lapsed
}

// Lapsed is what Check last reported.
func (e *Expiry) Lapsed() bool { return e.lapsed }
