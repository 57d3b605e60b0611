package conformance

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"time"

	"github.com/dlock/dlock/backend"
)

// What follows is for cases that call a backend themselves, through a bare peer.

func newTicket(mode backend.Mode) backend.Ticket {
	id := make([]byte, 16)
	_, _ = rand.Read(id) // never fails
	t := backend.Ticket{ID: hex.EncodeToString(id), Name: lockName, Mode: mode, Since: time.Now()}
	if mode == backend.Permit {
		t.Permits = 1
	}
	return t
}

// insist repeats a call to a bare backend until it is answered, as dlock would.
func insist[T any](e *env, what string, call func(context.Context) (T, error)) (result T) {
	deadline := time.Now().Add(e.recovery())
	for {
		ctx, cancel := context.WithTimeout(e.ctx, prompt)
		result, err := call(ctx)
		cancel()
		if err == nil {
			return result
		}
		if backend.IsPermanent(err) || time.Now().After(deadline) {
			e.fatalf("%s: %v", what, err)
		}
		e.sleep(5 * poll)
	}
}

func (p *peer) enqueue(t backend.Ticket, want backend.Status) backend.State {
	s := insist(p.e, "Enqueue", func(ctx context.Context) (backend.State, error) { return p.tap.Enqueue(ctx, t, false) })
	if s.Status != want {
		p.e.fatalf("Enqueue reported %s, want %s", statusNames[s.Status], statusNames[want])
	}
	return s
}

func (p *peer) renew(tickets ...backend.Ticket) []backend.State {
	states := insist(p.e, "Renew", func(ctx context.Context) ([]backend.State, error) { return p.tap.Renew(ctx, tickets) })
	if len(states) != len(tickets) {
		p.e.fatalf("Renew reported %d states for %d tickets", len(states), len(tickets))
	}
	return states
}

// beat stands in for a bare peer's watchdog, which a lease that tickets share needs.
func (p *peer) beat() {
	if time.Since(p.lastBeat) > p.e.ttl()/6 {
		p.lastBeat = time.Now()
		p.renew()
	}
}

// reports checks what Renew says of each ticket. The legend names them.
func (p *peer) reports(legend string, tickets []backend.Ticket, want ...backend.Status) []backend.State {
	states := p.renew(tickets...)
	for i, s := range states {
		if s.Status != want[i] {
			p.e.errorf("Renew reported %s for ticket %d of (%s), want %s", statusNames[s.Status], i+1, legend, statusNames[want[i]])
		}
	}
	return states
}

func (p *peer) remove(t backend.Ticket) {
	insist(p.e, "Remove", func(ctx context.Context) (backend.Status, error) { return p.tap.Remove(ctx, t) })
}

var statusNames = map[backend.Status]string{
	backend.Unknown: "Unknown", backend.Waiting: "Waiting", backend.Held: "Held",
	backend.Revoked: "Revoked", backend.Gone: "Gone",
}
