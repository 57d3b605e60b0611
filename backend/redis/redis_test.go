package redis_test

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"go.uber.org/goleak"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend/redis"
	"github.com/dlock/dlock/backend/redlock"
)

const childEnv = "DLOCK_TEST_LOGGER"

func TestMain(m *testing.M) {
	if os.Getenv(childEnv) != "" {
		application()
		return
	}
	goleak.VerifyTestMain(m)
}

func refuse(context.Context, string, string) (net.Conn, error) { return nil, syscall.ECONNREFUSED }

// application fails to reach a server through dlock, and then through go-redis.
func application() {
	for _, url := range []string{"redis://a", "redis+sentinel://a/main", "redis+cluster://a", "redlock://a,b,c"} {
		ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
		_, _ = dlock.Open(ctx, url, dlock.WithDialer(refuse))
		cancel()
	}
	own := goredis.NewClient(&goredis.Options{DialerRetries: 1, MaxRetries: -1, Dialer: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("the application's own")
	}})
	own.Ping(context.Background())
}

func TestGoRedisLogsForTheApplicationAndNotForDlock(t *testing.T) {
	t.Parallel()
	child := exec.CommandContext(t.Context(), os.Args[0])
	child.Env = append(os.Environ(), childEnv+"=1")
	out, err := child.CombinedOutput()
	if err != nil || strings.Count(string(out), "\n") != 1 || !strings.Contains(string(out), "the application's own") {
		t.Errorf("want one line, about the application's client; got %v:\n%s", err, out)
	}
}

func TestTypedConstructorsReportAnOutageAsOpenDoes(t *testing.T) {
	t.Parallel()
	var clients []*goredis.Client
	for _, addr := range []string{"a:1", "b:1", "c:1"} {
		client := goredis.NewClient(&goredis.Options{Addr: addr, MaxRetries: -1, Dialer: func(context.Context, string, string) (net.Conn, error) {
			ours, theirs := net.Pipe()
			return ours, theirs.Close()
		}})
		defer client.Close()
		clients = append(clients, client)
	}
	failures := make(chan error)
	go func() {
		_, err := redis.New(t.Context(), clients[0], redis.Options{})
		failures <- err
	}()
	_, err := redlock.New(t.Context(), clients, redlock.Options{})
	for _, err := range []error{err, <-failures} {
		if !errors.Is(err, dlock.ErrUnavailable) {
			t.Errorf("New returned %v, want ErrUnavailable", err)
		}
	}
}
