package workload

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/dlock/dlock/internal/faultnet"
	"github.com/dlock/dlock/internal/outage"
)

// Target is one client, and what can go wrong for it.
type Target struct {
	*Client
	// Outages cut the client off, and Glitches only disturb it. There must be
	// at least one outage.
	Outages, Glitches []Fault
	// Heal ends whichever of them is in force.
	Heal func()
}

// Fault lasts from Start until its client is healed.
type Fault struct {
	Name  string
	Start func()
	// Stop, if not nil, comes just before the healing.
	Stop func()
}

// Behind describes a client that makes all its connections through p.
func Behind(p *faultnet.Proxy, c *Client, ttl time.Duration) Target {
	return Target{
		Client: c,
		Heal:   p.Heal,
		Outages: []Fault{
			{Name: "silence", Start: p.Silence},
			{Name: "silence, then a reset", Start: p.Silence, Stop: p.Reset},
			{Name: "refusal", Start: p.Refuse},
		},
		Glitches: []Fault{
			{Name: "reset", Start: p.Reset},
			{Name: "slow requests", Start: func() { p.Delay(ttl/20, 0) }},
			{Name: "slow replies", Start: func() { p.Delay(0, ttl/20) }},
			{Name: "lost reply", Start: func() { p.LoseReply(0) }},
			{Name: "late requests", Start: p.Silence, Stop: func() {
				deliver := p.Strand()
				p.Heal()
				time.Sleep(ttl / 10) // retries and clean-up overtake them
				deliver()
			}},
		},
	}
}

// Most faults are too short to cost a lease. One in lapseEvery, starting with
// firstLapse, cuts a holder off for longer than the TTL.
const (
	firstLapse = 4
	lapseEvery = 16
)

// disturb injects one fault after another, until the round has gone far enough.
func (r *round) disturb(ctx context.Context, rng *rand.Rand, least time.Duration) {
	began := time.Now()
	for n := 0; ctx.Err() == nil; n++ {
		if n > firstLapse && time.Since(began) >= least && r.history.Totals().Grants >= r.MinGrants {
			return
		}
		outage.Sleep(ctx, upTo(rng, r.TTL/8))
		i := rng.IntN(len(r.Clients))
		c := r.Clients[i]
		faults, length, healed := c.Outages, upTo(rng, r.TTL/6), make(chan struct{})
		if n%lapseEvery == firstLapse {
			length = r.TTL + 3*length
			select {
			case r.victims[i] <- healed:
			case <-ctx.Done():
				return
			}
		} else if rng.IntN(3) > 0 && len(c.Glitches) > 0 {
			faults = c.Glitches
		}

		f := faults[rng.IntN(len(faults))]
		r.history.Note("fault: %s, for %s, lasting %s", f.Name, c.Name, Seconds(length))
		f.Start()
		outage.Sleep(ctx, length)
		if f.Stop != nil {
			f.Stop()
		}
		c.Heal()
		close(healed)
		r.Faults++
	}
}
