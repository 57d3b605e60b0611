package dlockotel

import (
	"context"
	"sync"

	"go.opentelemetry.io/otel/metric"

	"github.com/dlock/dlock"
)

// A fleet is the open clients that report to one provider. They share a callback,
// because of two observations of a gauge a provider keeps only the last.
type fleet struct {
	clients      sync.Map // with keys of *dlock.Client; a collection must not wait for fleets.mu, under which we wait for it
	size         int
	registration metric.Registration
}

var fleets = struct {
	mu sync.Mutex
	of map[metric.MeterProvider]*fleet
}{of: map[metric.MeterProvider]*fleet{}}

// monitor adds c to the provider's gauges until stop is called.
func monitor(provider metric.MeterProvider, c *dlock.Client) (stop func()) {
	fleets.mu.Lock()
	defer fleets.mu.Unlock()
	f := fleets.of[provider]
	if f == nil {
		f = &fleet{}
		f.register(provider.Meter(scope))
		fleets.of[provider] = f
	}
	f.clients.Store(c, true)
	f.size++
	return func() {
		fleets.mu.Lock()
		defer fleets.mu.Unlock()
		f.clients.Delete(c)
		if f.size--; f.size > 0 {
			return
		}
		if delete(fleets.of, provider); f.registration != nil {
			handled(f, f.registration.Unregister())
		}
	}
}

func (f *fleet) register(meter metric.Meter) {
	count := func(name, unit, description string) metric.Int64ObservableGauge {
		return handled(meter.Int64ObservableGauge(name, metric.WithDescription(description), metric.WithUnit(unit)))
	}
	holders := count("dlock.holders", "{hold}", "Leases that are neither unlocked nor lost.")
	waiters := count("dlock.waiters", "{call}", "Calls that are taking a lock.")
	unreleased := count("dlock.unreleased", "{entry}", "Entries that an outage keeps on the server.")
	validity := handled(meter.Float64ObservableGauge("dlock.validity.least", metric.WithUnit("s"),
		metric.WithDescription("How long the server is known to keep the hold whose renewal is most overdue.")))

	f.registration = handled(meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		s := f.stats()
		o.ObserveInt64(holders, int64(s.Held))
		o.ObserveInt64(waiters, int64(s.Waiting))
		o.ObserveInt64(unreleased, int64(s.Unreleased))
		if s.LeastValidity > 0 { // a zero would set off the alert for a low one
			o.ObserveFloat64(validity, s.LeastValidity.Seconds())
		}
		return nil
	}, holders, waiters, unreleased, validity))
}

func (f *fleet) stats() (all dlock.Stats) {
	for c := range f.clients.Range {
		s := c.(*dlock.Client).Stats()
		all.Held, all.Waiting, all.Unreleased = all.Held+s.Held, all.Waiting+s.Waiting, all.Unreleased+s.Unreleased
		if s.LeastValidity > 0 && (all.LeastValidity == 0 || s.LeastValidity < all.LeastValidity) {
			all.LeastValidity = s.LeastValidity
		}
	}
	return all
}
