// Package warm reuses goroutines. A new one spends longer growing its stack for
// a database client than the request itself takes to encode. docs/design.md has the gain.
package warm

import "time"

// linger is how long a goroutine waits for more work.
const linger = 20 * time.Millisecond

// A Pool has as many goroutines as there is work, and none soon after.
type Pool struct {
	work chan func()
	stop <-chan struct{}
}

// New returns a pool whose goroutines do not linger once stop is closed. It may be nil.
func New(stop <-chan struct{}) *Pool { return &Pool{make(chan func()), stop} }

// Go is the go statement.
func (p *Pool) Go(fn func()) {
	select {
	case p.work <- fn:
	default:
		go p.serve(fn)
	}
}

func (p *Pool) serve(fn func()) {
	fn()
	for idle := time.NewTimer(linger); ; idle.Reset(linger) {
		select {
		case fn := <-p.work:
			fn()
		case <-idle.C:
			return
		case <-p.stop:
			return
		}
	}
}
