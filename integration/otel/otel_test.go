// Package otel_test tests dlockotel on the OpenTelemetry SDK, which users of dlock
// should not have to download.
package otel_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.uber.org/goleak"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/backend/memory"
	"github.com/dlock/dlock/dlockotel"
	"github.com/dlock/dlock/dlocktest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newBackend() backend.Backend { return must(memory.New(memory.Options{})) }

// telemetry is what a client reported. Metrics are by name and attributes, and
// are a counter's value or a histogram's sum.
type telemetry struct {
	spans   []sdktrace.ReadOnlySpan
	metrics map[string]float64
}

// observe runs use on a fake clock, inside a span.
func observe(t *testing.T, opts dlockotel.Options, open func() backend.Backend, use func(context.Context, *dlock.Client)) (got telemetry) {
	synctest.Test(t, func(t *testing.T) {
		spans, reader := tracetest.NewSpanRecorder(), sdkmetric.NewManualReader()
		opts.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
		opts.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))
		client := must(dlock.New(open(), dlockotel.Observe(opts)))
		ctx, request := opts.TracerProvider.Tracer("test").Start(t.Context(), "request")
		use(ctx, client)
		client.Close()

		got = telemetry{spans.Ended(), collect(t, reader)}
		for _, span := range got.spans {
			if !span.Parent().Equal(request.SpanContext()) {
				t.Fatalf("%s is not under its caller's span", span.Name())
			}
		}
	})
	return got
}

func encode(attrs attribute.Set) string {
	return strings.ReplaceAll(attrs.Encoded(attribute.DefaultEncoder()), "dlock.", "")
}

func collect(t *testing.T, reader sdkmetric.Reader) map[string]float64 {
	var data metricdata.ResourceMetrics
	if err := reader.Collect(t.Context(), &data); err != nil {
		t.Fatal(err)
	}
	values := map[string]float64{}
	for _, scope := range data.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch data := m.Data.(type) {
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					values[m.Name+"{"+encode(p.Attributes)+"}"] = p.Sum
				}
			case metricdata.Gauge[int64]:
				values[m.Name] = float64(data.DataPoints[0].Value)
			case metricdata.Gauge[float64]:
				values[m.Name] = math.Floor(data.DataPoints[0].Value)
			case metricdata.Sum[int64]:
				for _, p := range data.DataPoints {
					values[m.Name+"{"+encode(p.Attributes)+"}"] = float64(p.Value)
				}
			}
		}
	}
	return values
}

func TestWaitsHoldsAndLossesAreReportedWithNamesOnlyOnSpans(t *testing.T) {
	var token int64
	got := observe(t, dlockotel.Options{}, newBackend, func(ctx context.Context, c *dlock.Client) {
		lease := must(c.Mutex("a", dlock.MaxHold(7*time.Second)).Lock(ctx))
		token = lease.Token()
		_, _ = c.RWMutex("a", dlock.MaxWait(2*time.Second)).RLock(ctx)
		brief, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, _ = c.Mutex("a").Lock(brief)
		<-lease.Context().Done()
		_ = lease.Unlock()
	})

	metrics := map[string]float64{
		"dlock.wait.duration{mode=write,outcome=granted}": 0,
		"dlock.wait.duration{mode=read,outcome=busy}":     2,
		"dlock.wait.duration{mode=write,outcome=timeout}": 1,
		"dlock.hold.duration{mode=write,outcome=lost}":    7,
		"dlock.losses{mode=write}":                        1,

		"dlock.events.dropped{}": 0, "dlock.release.failures{}": 0, "dlock.renewal.failures{}": 0, "dlock.retries{}": 0,
	}
	if !maps.Equal(got.metrics, metrics) {
		t.Errorf("got %v\nwant %v", got.metrics, metrics)
	}
	var spans []string
	for _, s := range got.spans {
		spans = append(spans, fmt.Sprintf("%s %v %v %s", s.Name(), s.EndTime().Sub(s.StartTime()), s.Status().Code, encode(attribute.NewSet(s.Attributes()...))))
	}
	want := []string{
		fmt.Sprint(`dlock.wait 0s Unset mode=write,names=["a"],outcome=granted,token=`, token),
		`dlock.wait 2s Unset mode=read,names=["a"],outcome=busy`,
		`dlock.wait 1s Error mode=write,names=["a"],outcome=timeout`,
		fmt.Sprint(`dlock.hold 7s Error mode=write,names=["a"],outcome=lost,token=`, token),
	}
	if !slices.Equal(spans, want) {
		t.Errorf("got %q\nwant %q", spans, want)
	}
}

func TestGroupLabelsMetrics(t *testing.T) {
	kind := func(name string) string { return strings.Split(name, ":")[0] }
	got := observe(t, dlockotel.Options{Group: kind}, newBackend, func(ctx context.Context, c *dlock.Client) {
		lease := must(c.Multi("account:1", "account:2").Lock(ctx))
		time.Sleep(3 * time.Second)
		_ = lease.Unlock()
	})
	if got.metrics["dlock.hold.duration{group=account,mode=write,outcome=released}"] != 3 {
		t.Errorf("got %v", got.metrics)
	}
}

// flaky fails its first renewals.
type flaky struct {
	backend.Backend
	failures chan error
}

func (f flaky) Renew(ctx context.Context, tickets []backend.Ticket) ([]backend.State, error) {
	select {
	case err := <-f.failures:
		return nil, err
	default:
		return f.Backend.Renew(ctx, tickets)
	}
}

func TestFailedRenewalsAreCounted(t *testing.T) {
	open := func() backend.Backend {
		f := flaky{newBackend(), make(chan error, 2)}
		f.failures <- errors.New("no answer")
		f.failures <- errors.New("still no answer")
		return f
	}
	got := observe(t, dlockotel.Options{}, open, func(ctx context.Context, c *dlock.Client) {
		lease := must(c.Mutex("a").Lock(ctx))
		time.Sleep(time.Minute)
		_ = lease.Unlock()
	})
	if got.metrics["dlock.renewal.failures{}"] != 2 || got.metrics["dlock.losses{mode=write}"] != 0 {
		t.Errorf("got %v", got.metrics)
	}
}

func TestEventsThatASlowExportMissesAreCounted(t *testing.T) {
	const calls = 5000
	stuck := true
	stall := func(string) string {
		if stuck {
			stuck = false
			time.Sleep(time.Second)
		}
		return ""
	}
	got := observe(t, dlockotel.Options{Group: stall}, newBackend, func(ctx context.Context, c *dlock.Client) {
		for range calls / 2 {
			_ = must(c.Mutex("a").Lock(ctx)).Unlock()
		}
		time.Sleep(2 * time.Second)
	})
	if dropped := int(got.metrics["dlock.events.dropped{}"]); dropped == 0 || dropped+len(got.spans) != calls {
		t.Errorf("%d spans and %d dropped, want %d in all, and some dropped", len(got.spans), dropped, calls)
	}
}

// grudging fails its first Enqueue, and refuses every Remove.
type grudging struct{ flaky }

func (g grudging) Enqueue(ctx context.Context, t backend.Ticket, try bool) (backend.State, error) {
	if len(g.failures) > 0 {
		return backend.State{}, <-g.failures
	}
	return g.Backend.Enqueue(ctx, t, try)
}

func (grudging) Remove(context.Context, backend.Ticket) (backend.Status, error) {
	return backend.Unknown, backend.Permanent(errors.New("no right to delete"))
}

func TestRetriesAndRefusedReleasesAreCounted(t *testing.T) {
	open := func() backend.Backend {
		g := grudging{flaky{newBackend(), make(chan error, 1)}}
		g.failures <- errors.New("out of memory")
		return g
	}
	got := observe(t, dlockotel.Options{}, open, func(ctx context.Context, c *dlock.Client) {
		_ = must(c.Mutex("a").Lock(ctx)).Unlock()
	})
	if got.metrics["dlock.retries{}"] != 1 || got.metrics["dlock.release.failures{}"] != 1 || got.metrics["dlock.losses{mode=write}"] != 0 {
		t.Errorf("got %v", got.metrics)
	}
}

func TestGaugesCoverTheOpenClientsOfAProvider(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, store := sdkmetric.NewManualReader(), dlocktest.New(t)
		opts := dlockotel.Options{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}
		want := func(gauges string) {
			t.Helper()
			synctest.Wait()
			m := collect(t, reader)
			maps.DeleteFunc(m, func(name string, _ float64) bool { return strings.Contains(name, "{") })
			if got := strings.ReplaceAll(fmt.Sprint(m), "dlock.", ""); got != gauges {
				t.Fatalf("got %s, want %s", got, gauges)
			}
		}
		a, b := store.Client(dlockotel.Observe(opts)), store.Client(dlockotel.Observe(opts))
		want("map[holders:0 unreleased:0 waiters:0]")

		older := must(a.Mutex("a").Lock(t.Context()))
		time.Sleep(4 * time.Second)
		newer := must(b.Mutex("b").Lock(t.Context()))
		go func() { _, _ = b.Mutex("a", dlock.MaxWait(time.Second)).Lock(t.Context()) }()
		want("map[holders:2 unreleased:0 validity.least:26 waiters:1]")

		time.Sleep(2 * time.Second)
		store.Down()
		_ = older.Unlock()
		want("map[holders:1 unreleased:1 validity.least:27 waiters:0]")

		store.Up()
		_, _, _ = newer.Unlock(), a.Close(), b.Close()
		want("map[]")
	})
}
