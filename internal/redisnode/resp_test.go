package redisnode

import (
	"errors"
	"net"
	"os"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/dlock/dlock/backend"
)

func TestRepliesAreReadWhereverTheyAreSplit(t *testing.T) {
	const wire = "*3\r\n:1790000000000001\r\n*3\r\n:4\r\n*2\r\n$4\r\n\r\n*1\r\n$0\r\n\r\n*0\r\n$-1\r\n-NOSCRIPT no\r\n+OK\r\n"
	want := []any{[]any{int64(1790000000000001), []any{int64(4), []any{"\r\n*1", ""}, []any{}}, nil}, replyError("NOSCRIPT no"), "OK"}
	for at := range len(wire) {
		synctest.Test(t, func(t *testing.T) {
			ours, theirs := net.Pipe()
			defer ours.Close()
			go func() {
				_, _ = theirs.Read(make([]byte, 64))
				_, _ = theirs.Write([]byte(wire[:at]))
				time.Sleep(time.Second)
				_, _ = theirs.Write([]byte(wire[at:]))
			}()
			c := &conn{Conn: ours}
			if err := c.send(request{}.words("ping"), len(want), time.Now().Add(time.Second)); err != nil {
				t.Fatal(err)
			}
			if got, err := c.receive(time.Now().Add(briefTime)); !errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatalf("after %d bytes, got %v, %v", at, got, err)
			}
			if got, err := c.receive(time.Now().Add(time.Minute)); err != nil || !reflect.DeepEqual(got, want) {
				t.Fatalf("split after %d bytes, got %#v, %v", at, got, err)
			}
		})
	}
}

func TestWhatIsNotOneReplyIsRefused(t *testing.T) {
	for _, wire := range []string{"HTTP/1.1 400", "\x15\x03\x01", ":one\r\n", "$\r\n", ":1\r\n:2\r\n", ":\n"} {
		in := inbox{data: []byte(wire), missing: 1}
		if _, err := in.complete(); !errors.Is(err, errNotRESP) {
			t.Errorf("%q gives %v", wire, err)
		}
	}
}

func TestAnyTextIsOneWordOfARequest(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		words := rapid.SliceOf(rapid.StringOf(rapid.RuneFrom([]rune("\r\n$*1é\x00")))).Draw(t, "words")
		got, rest := decodeAll(request{}.words(words...), 1)
		for i, word := range got[0].([]any) {
			if word != words[i] || len(rest) > 0 {
				t.Fatalf("got %q and %q", got, rest)
			}
		}
	})
}

func TestARecordEndsWithTheEncodedTicket(t *testing.T) {
	cfg, err := Config{}.Resolve()
	if err != nil {
		t.Fatal(err)
	}
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.SampledFrom([]string{"", "@", `"since":"0001-01-01T00:00:00Z"}`, "<é>\n"})
		ticket := backend.Ticket{
			ID: strings.Repeat("a", 32), Mode: rapid.SampledFrom([]backend.Mode{backend.Write, backend.Read}).Draw(t, "mode"),
			Owner: backend.Owner{Host: text.Draw(t, "host"), Label: text.Draw(t, "label")},
			Since: time.Unix(0, rapid.Int64().Draw(t, "since")).In(time.FixedZone("", 3600)),
		}
		kind := string(ticket.Mode)
		if ticket.Permits = rapid.IntRange(0, 2).Draw(t, "permits"); ticket.Permits > 0 {
			ticket.Mode, kind = backend.Permit, "permit:"+strconv.Itoa(ticket.Permits)
		}
		want := strings.Join([]string{" 7", kind, cfg.client, string(ticket.Encode())}, " ")
		if got := cfg.Entry(&ticket, 7); got != want {
			t.Fatalf("got  %s\nwant %s", got, want)
		}
	})
}
