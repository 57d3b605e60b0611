// Package dlockotel reports a dlock client's work to OpenTelemetry.
//
// Each wait and each hold is a span, "dlock.wait" or "dlock.hold", under the span
// of the context that took the lock. It is made when the wait or hold has ended.
// The metrics are:
//
//	dlock.wait.duration     histogram, seconds, by dlock.mode and dlock.outcome
//	dlock.hold.duration     histogram, seconds, by dlock.mode and dlock.outcome
//	dlock.losses            counter, by dlock.mode
//	dlock.renewal.failures  counter
//	dlock.release.failures  counter of releases that the server refused
//	dlock.retries           counter of [dlock.EventRetry], which is rate-limited
//	dlock.events.dropped    counter of what the others miss because export fell behind
//	dlock.holders           gauge of leases that are held
//	dlock.waiters           gauge of calls that are taking a lock
//	dlock.unreleased        gauge of entries that an outage keeps on the server
//	dlock.validity.least    gauge, seconds, of the hold that is nearest to its end; absent with no hold
//
// The gauges are those of [dlock.Stats], over all the clients of a MeterProvider.
// A wait's outcome is granted, busy, unavailable, closed, canceled, timeout or
// error. A hold's is released or lost.
package dlockotel

import (
	"context"
	"errors"
	"slices"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/dlock/dlock"
)

const scope = "github.com/dlock/dlock/dlockotel"

// Options configures [Observe]. The zero value is ready to use.
type Options struct {
	// TracerProvider and MeterProvider default to the global ones.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider

	// Group maps a lock's name to the metric attribute dlock.group, such as
	// "account" for "account:42". Each value makes new time series, so it should
	// have few. Without it, names appear only on spans.
	Group func(name string) string
}

// Observe returns an option for [dlock.Open] or [dlock.New]. Close the client
// before shutting down the providers, so that they get its last events.
func Observe(opts Options) dlock.Option {
	if opts.TracerProvider == nil {
		opts.TracerProvider = otel.GetTracerProvider()
	}
	if opts.MeterProvider == nil {
		opts.MeterProvider = otel.GetMeterProvider()
	}
	meter := opts.MeterProvider.Meter(scope)
	seconds := func(name, description string) metric.Float64Histogram {
		return handled(meter.Float64Histogram(name, metric.WithDescription(description), metric.WithUnit("s"),
			metric.WithExplicitBucketBoundaries(.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300)))
	}
	counter := func(name, unit, description string) metric.Int64Counter {
		return handled(meter.Int64Counter(name, metric.WithDescription(description), metric.WithUnit(unit)))
	}
	o := &observer{
		group:           opts.Group,
		tracer:          opts.TracerProvider.Tracer(scope),
		waits:           seconds("dlock.wait.duration", "Time spent in a call that takes a lock."),
		holds:           seconds("dlock.hold.duration", "Time from a grant to its unlock or loss."),
		losses:          counter("dlock.losses", "{hold}", "Holds that ended before they were unlocked."),
		renewalFailures: counter("dlock.renewal.failures", "{attempt}", "Failed attempts to renew a client's leases."),
		releaseFailures: counter("dlock.release.failures", "{release}", "Releases that the server refused for good."),
		retries:         counter("dlock.retries", "{event}", "Reports of a call that met an error and will try again."),
		dropped:         counter("dlock.events.dropped", "{event}", "Events lost because observers fell behind."),
	}
	for _, c := range []metric.Int64Counter{o.renewalFailures, o.releaseFailures, o.retries, o.dropped} {
		c.Add(context.Background(), 0) // or a rate would miss the first event
	}
	return both(dlock.WithObserver(o.observe), dlock.WithMonitor(func(c *dlock.Client) func() { return monitor(opts.MeterProvider, c) }))
}

// both is generic because the type that an option configures is not exported.
func both[Option ~func(*Config), Config any](first, second Option) Option {
	return func(c *Config) {
		first(c)
		second(c)
	}
}

// handled passes an error to OpenTelemetry's handler: telemetry must not keep a
// client from opening.
func handled[T any](instrument T, err error) T {
	if err != nil {
		otel.Handle(err)
	}
	return instrument
}

type observer struct {
	group                            func(string) string
	tracer                           trace.Tracer
	waits, holds                     metric.Float64Histogram
	losses, retries, dropped         metric.Int64Counter
	renewalFailures, releaseFailures metric.Int64Counter
}

func (o *observer) observe(ctx context.Context, e dlock.Event) {
	if e.Dropped > 0 {
		o.dropped.Add(ctx, e.Dropped)
	}
	switch e.Kind {
	case dlock.EventWait:
		o.record(ctx, e, o.waits, waitOutcome(e.Err))
	case dlock.EventHold:
		outcome := "released"
		if e.Err != nil {
			outcome = "lost"
			o.losses.Add(ctx, 1, metric.WithAttributes(o.labels(e)...))
		}
		o.record(ctx, e, o.holds, outcome)
	case dlock.EventRenewalFailed:
		o.renewalFailures.Add(ctx, 1)
	case dlock.EventReleaseFailed:
		o.releaseFailures.Add(ctx, 1)
	case dlock.EventRetry:
		o.retries.Add(ctx, 1)
	}
}

func (o *observer) record(ctx context.Context, e dlock.Event, times metric.Float64Histogram, outcome string) {
	attrs := append(o.labels(e), attribute.String("dlock.outcome", outcome))
	ctx, span := o.tracer.Start(ctx, "dlock."+string(e.Kind), trace.WithTimestamp(e.Start),
		trace.WithAttributes(attrs...), trace.WithAttributes(attribute.StringSlice("dlock.names", e.Names)))
	if e.Token != 0 {
		span.SetAttributes(attribute.Int64("dlock.token", e.Token))
	}
	if e.Err != nil && outcome != "busy" && outcome != "canceled" { // those two are answers, not faults
		span.SetStatus(codes.Error, e.Err.Error())
	}
	span.End(trace.WithTimestamp(e.Start.Add(e.Duration)))
	times.Record(ctx, e.Duration.Seconds(), metric.WithAttributes(attrs...))
}

func (o *observer) labels(e dlock.Event) []attribute.KeyValue {
	attrs := []attribute.KeyValue{attribute.String("dlock.mode", string(e.Mode))}
	if o.group == nil {
		return attrs
	}
	var groups []string
	for _, name := range e.Names {
		groups = append(groups, o.group(name))
	}
	slices.Sort(groups)
	return append(attrs, attribute.String("dlock.group", strings.Join(slices.Compact(groups), ",")))
}

func waitOutcome(err error) string {
	switch {
	case err == nil:
		return "granted"
	case errors.Is(err, dlock.ErrBusy):
		return "busy"
	case errors.Is(err, dlock.ErrUnavailable):
		return "unavailable"
	case errors.Is(err, dlock.ErrClosed):
		return "closed"
	case errors.Is(err, context.Canceled):
		return "canceled"
	case errors.Is(err, context.DeadlineExceeded):
		return "timeout"
	}
	return "error"
}
