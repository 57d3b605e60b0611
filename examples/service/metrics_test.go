package main

import (
	"context"
	"errors"
	"net"
	"os"
	"regexp"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/dlockotel"
	"github.com/dlock/dlock/dlocktest"
)

func TestPrometheusHasEveryMetricOfTheRunbook(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	runbook, err := os.ReadFile("../../docs/runbook.md")
	must(err)
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry))
	must(err)
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))

	exported := map[string]bool{}
	synctest.Test(t, func(t *testing.T) {
		store := dlocktest.New(t)
		c := store.Client(dlockotel.Observe(dlockotel.Options{MeterProvider: meters}), dlock.WithDialer(new(net.Dialer).DialContext))
		err := dlock.Do(t.Context(), c.Mutex("lost"), func(context.Context, *dlock.Lease) error {
			return dlock.Do(t.Context(), c.Mutex("held"), func(context.Context, *dlock.Lease) error {
				store.Lose("lost")
				synctest.Wait()
				families, err := registry.Gather()
				for _, f := range families {
					exported[f.GetName()] = true
					exported[f.GetName()+"_count"] = f.GetMetric()[0].GetHistogram() != nil
				}
				return err
			})
		})
		if !errors.Is(err, dlock.ErrLost) {
			t.Errorf("the lost hold returned %v", err)
		}
	})
	names := regexp.MustCompile(`\bdlock_[a-z_]+`).FindAllString(string(runbook), -1)
	if len(names) == 0 {
		t.Fatal("the runbook names no metric")
	}
	for _, name := range names {
		if !exported[name] {
			t.Errorf("the runbook names %s, which is not exported", name)
		}
	}
}
